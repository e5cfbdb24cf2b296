"""The protocols of text-generation-webui, KoboldAI, llama.cpp and Ollama, as chat front ends speak them."""
