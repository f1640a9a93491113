# For the tools. The libraries link none of it.
hushring_layer(coll_tuning collective_timer.cc world.cc)
target_link_libraries(hushring_coll_tuning PUBLIC hushring_coll hushring_tuning)
