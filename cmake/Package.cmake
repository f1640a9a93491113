# find_package(hushring): the targets that src/ installs into the export set.
include(CMakePackageConfigHelpers)
