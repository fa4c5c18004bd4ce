"""The ops that meshfold owns, one file for each family."""
