# Peers without the key in large numbers (crowds), and peers with it that announce too many bytes (lengths).
add_pytest(strangers.crowds test_crowds.py OWN_NETWORK SOAK_TIMEOUT 1800 PROPERTIES COST 7)
add_pytest(strangers.lengths test_lengths.py OWN_NETWORK SOAK_TIMEOUT 1800 PROPERTIES COST 15)
