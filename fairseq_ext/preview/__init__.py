"""What training would get, found by running its planner."""
