"""`make manual`: writes the record of public names, the reference and the pictures."""

import sys

from manual import pictures, reference, surface
from manual.pages import ROOT

if broken := surface.broken(surface.recorded(), lines := surface.lines()):
    sys.exit("\n  ".join([f"These would break users' code. If you must, edit {surface.RECORD} by hand:", *broken]))
surface.RECORD.write_text(surface.HEADER + "".join(f"{line}\n" for line in lines), "utf-8")
for path, text in [(ROOT / "docs" / "reference.md", reference.page()), *pictures.pictures()]:
    path.write_text(text, "utf-8")
