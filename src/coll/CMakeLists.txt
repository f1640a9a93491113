add_subdirectory(schedule)
