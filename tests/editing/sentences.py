"""A sentence with two faults, and an answer that mends them."""

from scripted import replacing

FAULTY = "She have a dog, and it bark at night."
RIGHT = "She has a dog, and it barks at night."
mend = replacing("have", "has", "bark", "barks")
