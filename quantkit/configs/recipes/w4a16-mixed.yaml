# 4 bits, with 8 in the first layer and the last two.
method: gptq
bits: 4
rules:
  - layers: [0, -2, -1]
    bits: 8
