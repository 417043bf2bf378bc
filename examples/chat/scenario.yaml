# An hour of Azure's coding assistant, on llama.cpp's server. docs/language-models.md walks through it.
models:
  chat:
    command: [llama-server, -m, chat.gguf, --port, "{port}", -t, "{cores}", -np, "{max_batch}", -c, 4096]
    max_batch: 4
workloads:
  - model: chat
    arrivals: {trace: {file: AzureLLMInferenceTrace_code.csv}}
    prompt_tokens: {column: ContextTokens, max: 512}
    output_tokens: {column: GeneratedTokens, max: 64}
    slo: {ttft: {p95: 2s}, p95: 3s}
