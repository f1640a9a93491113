include(../peers/suite.cmake)
waiting_suite(process)
