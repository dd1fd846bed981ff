# Exceptions to what probing finds, by `model_type`.
#   dense:  {pattern of Linears within a layer: why they stay unquantized}
#   refuse: why no checkpoint of this type would load correctly
#   unrotated: why no rotated one would
gemma:
  unrotated: SGLang ignores this model's stored head, and rotation needs one
lfm2:
  unrotated: vLLM always ties this model's head to its embedding, and rotation needs them apart
