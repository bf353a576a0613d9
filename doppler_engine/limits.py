"""The most that is read from outside. These are no settings, or a stranger's config could raise them."""

MAX_FILE_BYTES = 1 << 28
MAX_LINE_CHARACTERS = 1 << 24
MAX_JSON_LEVELS = 64  # of a record or a JSON Schema
MAX_SCHEMA_CHARACTERS = 1 << 20

MAX_CONFIG_BYTES = 1 << 23
MAX_CONFIG_CHARACTERS = 1 << 21
MAX_CONFIG_VALUES = 100_000
MAX_CONFIG_LEVELS = 32
MAX_JOBS = 10_000

MAX_PACK_BYTES = 1 << 38  # unpacked
MAX_PACK_FILES = 1_000_000
MAX_PACK_GROWTH = 100  # in unpacking, of a pack that comes to more than SMALL_PACK_BYTES
SMALL_PACK_BYTES = 1 << 26

MAX_TEMPLATE_SECONDS = 5.0
MAX_TEMPLATE_VALUE = 1 << 24
MAX_TEMPLATE_TOTAL = 1 << 28
MAX_REGEX_SECONDS = 2.0
MAX_REGEX_LENGTH = 200_000
