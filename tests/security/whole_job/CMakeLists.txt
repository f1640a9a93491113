# Whole jobs on two nodes, with a capture of the link between them.
add_executable(static_nccl static_nccl.c)
add_executable(plain_program static_nccl.c)
target_compile_definitions(static_nccl PRIVATE WITH_BANNER)
foreach(program static_nccl plain_program)
  target_link_libraries(${program} PRIVATE hushring_options)
endforeach()

add_pytest(whole_job test_nccl.py test_libraries.py EACH_FUNCTION)
add_pytest(whole_job.torch test_torch.py EACH_FUNCTION PROPERTIES FIXTURES_REQUIRED torch COST 20)
add_pytest(whole_job.full test_nccl.py test_torch.py CONFIGURATION full ENVIRONMENT FULL=1
  PROPERTIES FIXTURES_REQUIRED torch TIMEOUT 1200)
