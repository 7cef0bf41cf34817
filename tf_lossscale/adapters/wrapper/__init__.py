"""What an optimizer wrapper does in every framework: it joins separate calls into steps."""
