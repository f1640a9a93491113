hushring_layer(engine
  host_engine.cc publish.cc reduce.cc
  hear/format.cc hear/host.cc hear/pass.cc)
target_link_libraries(hushring_engine PUBLIC hushring_crypto)
# Their loops are marked for the vectoriser, and -O3 would only unroll their tails.
set(vectorised -O2 -fopenmp-simd -fno-trapping-math)
set_source_files_properties(reduce.cc PROPERTIES COMPILE_OPTIONS "${vectorised}")
set_source_files_properties(hear/host.cc PROPERTIES COMPILE_OPTIONS
  "${vectorised};-ftree-vectorize;-fno-math-errno;-ffp-contract=off")
