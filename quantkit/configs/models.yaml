# Exceptions to the probed module tree, by `model_type`.
#   dense:  {pattern of Linears within a layer: why they stay unquantized}
#   refuse: why no checkpoint of this type would load correctly
{}
