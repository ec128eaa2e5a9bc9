"""What all of SGLang's adapters share."""

from typing import Any

from dsa_indexer.integrations.servers.plugin import Plugin, module

PLUGIN = Plugin("sglang", "1.0.1")

ATTENTION = "sglang.srt.layers.attention"

PLUGIN.reports("sglang.srt.models.step5:Step5Indexer", "it has another formula")
PLUGIN.reports("sglang.srt.models.nemotron_shortcut:NemotronShortcutIndexer", "it has no adapter")


def allowed_sms() -> int | None:
    """Return how many SMs DeepGEMM may use just now. The server's own `resolve_num_sms` remembers its first answer."""
    wrapper = module("sglang.srt.layers.deep_gemm_wrapper.entrypoint")
    return wrapper.deep_gemm.get_num_sms() if wrapper.ENABLE_JIT_DEEPGEMM else None


def rows_per_request(forward_batch: Any, metadata: Any) -> int:
    """Count each request's rows in a decode step, since on Hopper the server makes each draft token a request."""
    requests = metadata.get_seqlens_int32().shape[0]
    if not forward_batch.forward_mode.is_target_verify() or not requests:  # only then do all have equally many
        return 1
    return max(sum(metadata.get_dsa_extend_len_cpu()) // requests, 1)
