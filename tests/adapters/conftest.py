"""Having this file puts the folder on the path, for the tests in the folders below it."""
