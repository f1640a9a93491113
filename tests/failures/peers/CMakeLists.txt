foreach(topic lateness loss nccl outages)
  add_pytest(peers.${topic} test_${topic}.py SOAK_TIMEOUT 3600 PROPERTIES COST 20)
endforeach()
