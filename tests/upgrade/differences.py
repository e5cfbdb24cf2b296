"""The tests of 0.1.0 that fail against this release, each under its reason."""

ANTHROPIC, RESPONSES = "dialects/test_anthropic.py::", "dialects/test_responses.py::"
FRONT_ENDS, BAD_REQUESTS = "dialects/test_front_ends.py::", "proxy/test_bad_requests.py::"
CANNOT_CONTINUE = "failures/test_failover.py::test_where_continuing_would_be_wrong_the_reply_ends_in_an_error"

DIFFERENCES = {
    "An estimate refused prompts, and cut replies short, that the engine would have served. Now the engine judges.": [
        ANTHROPIC + "test_a_request_like_claude_codes",
        ANTHROPIC + "test_an_overflow_is_worded_as_claude_code_expects[None]",
        RESPONSES + "test_the_output_limit_is_clamped_to_the_context",
        RESPONSES + "test_an_overflow_has_openais_code[None]",
        BAD_REQUESTS + "test_a_wrong_field_is_named[/v1/chat/completions-body13-400-messages]",
        BAD_REQUESTS + "test_a_wrong_field_is_named[/v1/completions-body19-400-prompt]",
        BAD_REQUESTS + "test_a_wrong_field_is_named[/v1/completions-body20-400-prompt]",
        "backends/test_controller.py::test_a_failure_is_an_error_code",
    ],
    "Some engines ignore max_completion_tokens, and so escaped the clamp. The limit now goes as max_tokens.": [
        BAD_REQUESTS + "test_no_spelling_of_the_length_escapes_the_clamp[fields3-sent3]",
    ],
    "What was refused as unsupported is served, or is refused for what is really wrong with it.": [
        ANTHROPIC + "test_a_bad_field_is_named[given1-max_tokens]",
        ANTHROPIC + "test_a_bad_field_is_named[given9-messages[0].content[0].source.type]",
        RESPONSES + "test_a_bad_field_is_named[given1-background]",
        RESPONSES + "test_a_bad_field_is_named[given3-input[0].id]",
        RESPONSES + "test_a_bad_field_is_named[given10-input[0].content[0].type]",
        FRONT_ENDS + "test_ollama_serves_raw_prompts_only",
    ],
    "A reply that broke off in its reasoning always failed. Now the engine is probed, to learn how to continue one.": [
        RESPONSES + "test_interleaved_calls_make_a_round_trip",  # it takes the probe for its second request
        CANNOT_CONTINUE + "[chat-delta3-fields3-reasoning]",
        CANNOT_CONTINUE + "[anthropic-delta4-fields4-reasoning]",
        CANNOT_CONTINUE + "[responses-delta5-fields5-reasoning]",
        CANNOT_CONTINUE + "[chat-delta6-fields6-reasoning]",
    ],
    "An object has gained fields, and the test compares all of it.": [
        FRONT_ENDS + "test_what_clients_ask_first[/api/tags-expected10]",
        "watching/test_admin.py::test_counters_are_the_sum_over_all_fronts",
    ],
    "Requests that were already queued could overshoot a quota. Now each reserves its tokens first.": [
        "records/test_keys.py::test_a_quota_cannot_be_dodged_by_queueing_ahead",
    ],
    "The default rate limit refused one Open WebUI that indexes a file. It is 3,000 a minute, up from 1,200.": [
        "records/test_keys.py::test_terms_apply_and_change",
    ],
    "One failing model took its whole backend out. Now only that model is left out, and the log says so.": [
        "proxy/test_cluster.py::test_a_backend_that_passes_checks_but_fails_requests_is_left_out_then_tried_again",
    ],
    "It reads the source, which has been rearranged, and sends no request.": [
        "records/test_keys.py::test_a_managed_key_has_every_term_of_a_yaml_key",
        "watching/test_public.py::test_no_script_turns_text_into_markup",
    ],
}
