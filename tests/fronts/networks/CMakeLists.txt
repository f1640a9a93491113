# Hosts of many shapes, in namespaces.
foreach(topic choice handshakes meetings parties)
  add_pytest(networks.${topic} test_${topic}.py PROPERTIES COST 30)
endforeach()
add_pytest(networks.choice.full test_choice.py CONFIGURATION full ENVIRONMENT FULL=1)
add_pytest(networks.meetings.full test_meetings.py CONFIGURATION full
  ENVIRONMENT FULL=1 TORCH_PYTHON=${PROJECT_SOURCE_DIR}/.deps/torch/bin/python PROPERTIES FIXTURES_REQUIRED torch)
