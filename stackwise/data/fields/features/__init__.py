"""Fields for the columns of a table. Each gives `[batch, n]`, and `TableField` joins them."""
