"""Fields for the columns of a table. Each gives float32 `[batch, n]`, and `TableField` joins them."""
