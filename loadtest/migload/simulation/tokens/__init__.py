"""Servers that batch continuously: vLLM, llama.cpp and their like."""
