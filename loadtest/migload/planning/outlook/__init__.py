"""What follows from a plan: the months ahead, the minutes that it leaves out, and a fleet that scales."""
