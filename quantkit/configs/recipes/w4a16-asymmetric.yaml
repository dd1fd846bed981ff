# A zero point for each group: slightly larger than w4a16, and every scale is positive.
method: gptq
bits: 4
symmetric: false
