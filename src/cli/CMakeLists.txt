set(doctor doctor/doctor.cc doctor/nccl.cc doctor/network.cc doctor/report.cc doctor/trial.cc)
add_executable(hushring_cli aggregate.cc env.cc keygen.cc launchers.cc main.cc mpi.cc named_files.cc pubkey.cc run.cc
  sealing.cc ${doctor} report/findings.cc report/process.cc report/report.cc)
set_target_properties(hushring_cli PROPERTIES OUTPUT_NAME hushring)
target_link_libraries(hushring_cli PRIVATE hushring_mpi hushring_nccl hushring_tune CLI11::CLI11 nlohmann_json::nlohmann_json)
# Optimising the argument parser and the doctor would double the time to compile them, for nothing.
set_source_files_properties(launchers.cc main.cc report/report.cc ${doctor} PROPERTIES COMPILE_OPTIONS -O0)
