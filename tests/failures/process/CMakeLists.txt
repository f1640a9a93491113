foreach(topic delivery kernel_fault lifetime shortages signals)
  add_pytest(process.${topic} test_${topic}.py SOAK_TIMEOUT 3600 PROPERTIES COST 10)
endforeach()
