"""Makes the API reference show docstrings' `>>>` examples as code."""

import re

import griffe


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            examples = r"(?m)^>>> .*(\n.+)*"
            obj.docstring.value = re.sub(examples, r"```python\n\g<0>\n```", obj.docstring.value)
