"""Changes the types that a traced graph computes in: autocast narrows, and widening widens."""
