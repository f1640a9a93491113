# Short names for the CMake presets. Each target first installs what is missing.
.PHONY: build setup configure check test test-escort test-schedules rdma-machine test-rdma test-torch test-mpi test-large soak sanitize fuzz wheel test-install portability compat demo bench bench-docs gpu-check gpu-bundle kernel-report lint format clean

build: configure
	cmake --build --preset default

setup:
	scripts/setup.sh

configure: setup
	cmake --preset default --log-level=WARNING

# The edit loop. Ninja configures again by itself when a CMake file changes.
check: build-dev/build.ninja
	cmake --build --preset dev
	ctest --preset dev --progress $(ARGS)

build-dev/build.ninja: CMakePresets.json | setup
	cmake --preset dev --log-level=WARNING

test: build
	ctest --preset default

test-escort: build
	ctest --preset default -C full -L escort

test-schedules: configure
	cmake --build --preset default --target test_schedules

# Debian's own kernel, emulated, so only on Debian for x86-64.
rdma-machine:
	scripts/setup.sh qemu-system-x86 busybox-static ibverbs-providers
	.deps/venv/bin/python -B tests/rdma/machine.py prepare

test-rdma: build rdma-machine
	ctest --preset default -C rdma -R '^rdma\.'

test-torch: build
	ctest --preset default -C torch -R '^torch\.'

# Debian's mpirun and mpicc stay Open MPI's when MPICH is installed beside it.
test-mpi:
	scripts/setup.sh mpich libmpich-dev hpcc gfortran
	cmake --preset default --log-level=WARNING
	cmake --build --preset default --target mpi_programs
	.deps/venv/bin/pip install --quiet --disable-pip-version-check --upgrade --target build/tests/mpi4py mpi4py==4.1.2
	ctest --preset default -C mpi -R '^mpi\.' -j1 $(ARGS)

test-large: configure
	cmake --build --preset default --target api_large_tests
	build/tests/bin/api_large_tests

soak: build
	ctest --preset default -C soak -L '^soak$$' -j1 --verbose $(ARGS)
	$(MAKE) sanitize
	scripts/fuzz.sh

sanitize: setup
	set -e; for preset in asan tsan; do \
	  cmake --preset $$preset --log-level=WARNING; cmake --build --preset $$preset; ctest --preset $$preset; \
	done

fuzz:
	scripts/fuzz.sh $(ARGS)

wheel: setup
	scripts/wheel.sh $(ARGS)

test-install: build wheel
	ctest --preset default -C install -R '^install\.'

portability: setup
	scripts/portability.sh $(ARGS)

compat: build
	scripts/compat.sh

demo: configure
	cmake --build --preset default --target demo

BENCH := PYTHONPATH=perf .deps/venv/bin/python -B -m bench

# As in: make bench ARGS="stream --no-curves"
bench: configure
	cmake --build --preset default --target bench_programs
	scripts/setup-torch.sh
	$(BENCH) $(ARGS)

bench-docs: setup
	$(BENCH) --publish docs/results/performance.md

gpu-check: configure
	cmake --build --preset default --target gpu_check_programs
	perf/gpu/gpu-check.sh --build build --nccl .deps/nccl/lib --output build/gpu-check $(ARGS)

gpu-bundle: configure
	cmake --build --preset default --target gpu_check_programs
	.deps/venv/bin/python perf/gpu/bundle.py $(ARGS)

kernel-report: configure
	cmake --build --preset default --target kernel_profiles
	.deps/venv/bin/python perf/kernels/kernel_report.py

lint: configure
	scripts/lint.sh

format: setup
	scripts/lint.sh --format

clean:
	rm -rf build build-dev build-asan build-tsan build-fuzz build-wheel build-portability dist
