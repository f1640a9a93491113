foreach(topic endurance scale)
  add_pytest(soak.${topic} test_${topic}.py OWN_NETWORK SOAK_TIMEOUT 7200)
endforeach()
