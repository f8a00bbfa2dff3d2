"""What the process that `forked.py` forks from does once, so that no command has to."""

import gc
import pkgutil
from contextlib import suppress
from importlib import import_module

gc.disable()

for name in ("pytest", "openai.resources", "httpcore2", "anyio._backends._asyncio", "jsonschema"):
    with suppress(ImportError):  # an older SDK has other libraries
        import_module(name)
for module in pkgutil.walk_packages(import_module("tapeduck").__path__, "tapeduck."):
    if module.name not in ("tapeduck.__main__", "tapeduck.pytest_plugin"):  # pytest loads its own plugins
        import_module(module.name)

import_module("tests.support.blank_archive").copy_from_now_on()
import_module("tapeduck.config").Config()  # which builds its validator
import_module("tapeduck.store.pricing").Pricing().estimate("gpt-4o", 1, 1)  # which loads the price list
_pages = import_module("tapeduck.ui.rendering")._environment()
for name in _pages.list_templates():
    _pages.get_template(name)

gc.freeze()
gc.enable()
