"""What compiled code needs: a cache, news of changed attributes, and a way to report problems."""
