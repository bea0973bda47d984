"""The gin files that ship with Stackwise; `stackwise configs` lists them."""
