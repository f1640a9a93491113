from hushring._programs import hushring

hushring()
