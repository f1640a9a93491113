hushring_layer(crypto
  ctr.cc gcm.cc gcrypt_handles.cc host_engine.cc job_key.cc noise.cc primitives.cc publish.cc record.cc reduce.cc secret.cc
  traffic_key.cc hear/format.cc hear/host.cc hear/pass.cc)
# Their loops are marked for the vectoriser, and -O3 would only unroll their tails.
set(vectorised -O2 -fopenmp-simd -fno-trapping-math)
set_source_files_properties(reduce.cc PROPERTIES COMPILE_OPTIONS "${vectorised}")
set_source_files_properties(hear/host.cc PROPERTIES COMPILE_OPTIONS
  "${vectorised};-ftree-vectorize;-fno-math-errno;-ffp-contract=off")
target_include_directories(hushring_crypto SYSTEM PRIVATE ${GCRYPT_INCLUDE_DIR})
target_link_libraries(hushring_crypto PUBLIC hushring_base PRIVATE ${GCRYPT_LIBRARY})
if(HUSHRING_IPSEC_MB AND IPSEC_MB_INCLUDE_DIR AND IPSEC_MB_LIBRARY)
  target_compile_definitions(hushring_crypto PUBLIC HUSHRING_HAVE_IPSEC_MB)
  target_include_directories(hushring_crypto SYSTEM PUBLIC ${IPSEC_MB_INCLUDE_DIR})
  target_link_libraries(hushring_crypto PUBLIC ${IPSEC_MB_LIBRARY})
else()
  message(STATUS "No ipsec-mb: the host engine will seal with libgcrypt")
endif()
