"""The protocols of text-generation-webui, KoboldAI and llama.cpp, as chat front ends speak them."""
