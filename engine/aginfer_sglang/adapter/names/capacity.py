"""The names that one copy a host needs. Any SGLang that has them all gets it."""

_CACHE = "srt.mem_cache"

NAMES = {
    f"{_CACHE}.kv_cache_builder": "build_kv_cache",
}
