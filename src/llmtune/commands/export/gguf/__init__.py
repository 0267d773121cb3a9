"""These modules turn an export into a GGUF file with an Ollama Modelfile, and check it in llama.cpp."""
