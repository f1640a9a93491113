# Each way to install, and what earlier releases left. `make test-install` adds the wheels and a git URL.
add_pytest(install.prefix test_prefix.py)
add_pytest(install.released test_released.py)
add_pytest(install.released_examples test_released.py CONFIGURATION install ENVIRONMENT FULL=1
  PROPERTIES FIXTURES_REQUIRED torch TIMEOUT 1200)
add_pytest(install.toolkit test_toolkit.py)
add_pytest(install.wheels test_wheels.py CONFIGURATION install PROPERTIES TIMEOUT 3000)
