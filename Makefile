# Short names for the CMake presets. Each target first installs what is missing.
.PHONY: build setup configure test demo lint format clean

build: configure
	cmake --build --preset default

setup:
	scripts/setup.sh

configure: setup
	cmake --preset default --log-level=WARNING

test: build
	ctest --preset default

demo: configure
	cmake --build --preset default --target demo

lint: configure
	scripts/lint.sh

format: setup
	scripts/lint.sh --format

clean:
	rm -rf build build-asan build-tsan
