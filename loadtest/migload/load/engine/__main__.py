"""The start of an engine's process."""

from migload.load.engine.compiled import prefer_compiled

prefer_compiled()

from migload.load.engine.loop import main  # noqa: E402

main()
