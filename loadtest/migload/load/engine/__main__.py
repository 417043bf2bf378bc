"""The start of an engine's process."""

from migload.common.imports import import_secrets_without_openssl
from migload.load.engine.compiled import prefer_compiled

import_secrets_without_openssl()
prefer_compiled()

from migload.load.engine.loop import main  # noqa: E402

main()
