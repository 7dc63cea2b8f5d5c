"""PMD-mean and PMD-part, two forms of policy mirror descent."""
