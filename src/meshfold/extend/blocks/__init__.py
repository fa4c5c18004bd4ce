"""Run a traced graph whose folds are not all for one kernel: products, top-k, and folds across ranks."""
