# Retrieval-augmented chat on llama.cpp's server. Each question is embedded, 60% of them have their documents
# reranked, and then the answer is streamed. Put llama-server on PATH and the three models beside this file:
#   migload run examples/rag.yaml
duration: 30s
models:
  embed:
    command: [llama-server, -m, embed.gguf, --embeddings, --pooling, mean, --port, "{port}", -t, "{cores}"]
  rerank:
    command: [llama-server, -m, rerank.gguf, --reranking, --port, "{port}", -t, "{cores}"]
  chat:
    command: [llama-server, -m, chat.gguf, --port, "{port}", -t, "{cores}"]
workloads:
  - {model: embed, api: embeddings, rate: 2, prompt_tokens: 30}
  - {model: rerank, api: rerank, after: embed, share: 60%, batch: 4, prompt_tokens: 100}
  - model: chat
    after: [embed, rerank]
    prompt_tokens: 300
    output_tokens: 32
    slo: {end_to_end: {ttft: {p95: 800ms}}, tpot: {p95: 50ms}}
layouts:
  shared: 1cpu
