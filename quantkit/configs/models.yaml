# Exceptions to what probing finds, by `model_type`.
#   dense:  {pattern of Linears within a layer: why they stay unquantized}
#   refuse: why no checkpoint of this type would load correctly
#   unrotated: why no rotated one would
every model:
  dense:
    "*.indexer.*": it picks the tokens to attend to
ernie4_5_vl_moe:
  refuse: its experts for text and for images are stored as one list
gemma:
  unrotated: SGLang ignores this model's stored head, and rotation needs one
lfm2:
  unrotated: vLLM always ties this model's head to its embedding, and rotation needs them apart
xlstm:
  refuse: its code fails in bfloat16 on rows longer than a chunk
