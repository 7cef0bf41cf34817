"""Where steps end and what a skip holds back, and the check of the whole plan."""
