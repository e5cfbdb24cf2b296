"""A vLLM worker that computes tokens with transformers. It knows temperature and grammars, and no other sampler.

Everything above it is vLLM's own: HTTP, templates, parsers, the scheduler, the detokenizer and shutdown.
"""

import torch
from transformers import AutoModelForCausalLM, DynamicCache
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


class Worker(WorkerBase):
    def init_device(self):
        self.device, self.sequences = torch.device("cpu"), {}

    def load_model(self, **_):
        self.model = AutoModelForCausalLM.from_pretrained(self.model_config.model, dtype=torch.float32).eval()

    def get_kv_cache_layer_configs(self):
        """Only the scheduler counts these blocks. Each sequence keeps a cache of its own."""
        spec = AttentionSpec(block_size=self.cache_config.block_size, num_kv_heads=1, head_size=64, dtype=torch.float32)
        return {"layers.0": KVCacheLayerConfig(FullAttentionManager.config(), spec)}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def determine_available_memory(self):
        return 2**25

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self):
        return ("generate",)

    def _nothing(self, *_, **__):
        return None

    initialize_from_config = reset_mm_cache = reset_encoder_cache = get_kv_connector_handshake_metadata = _nothing
    set_kv_cache_reclaimable = synchronize_device = probe_forward = sleep = wake_up = _nothing

    def execute_model(self, step):
        for name in step.finished_req_ids:
            self.sequences.pop(name, None)
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            self.sequences[new.req_id] = (list(new.prefill_token_ids), DynamicCache(), new.sampling_params)
            computed[new.req_id] = new.num_computed_tokens
        self.reached = {name: computed[name] + count for name, count in step.num_scheduled_tokens.items()}
        return None if self.reached else ModelRunnerOutput(req_ids=[])

    @torch.inference_mode()
    def sample_tokens(self, grammar):
        masks = (
            dict(zip(grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=False)) if grammar else {}
        )
        sampled = [self._next_token(name, reached, masks.get(name)) for name, reached in self.reached.items()]
        return ModelRunnerOutput(req_ids=list(self.reached), sampled_token_ids=sampled)

    def _next_token(self, name, reached, mask):
        tokens, cache, sampling = self.sequences[name]
        if reached < len(tokens):  # a chunk in the middle of the prompt
            return []
        unread = torch.tensor([tokens[cache.get_seq_length() :]])
        logits = self.model(unread, past_key_values=cache, logits_to_keep=1).logits[0, -1]
        if mask is not None:
            allowed = torch.tensor(mask).unsqueeze(1) >> torch.arange(32) & 1
            logits[allowed.flatten()[: len(logits)] == 0] = -torch.inf
        heat = sampling.temperature
        tokens.append(int(torch.multinomial((logits / heat).softmax(0), 1) if heat else logits.argmax()))
        return tokens[-1:]
