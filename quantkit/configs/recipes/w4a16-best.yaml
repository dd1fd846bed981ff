# The default's size and format, as close to the original as quantkit gets.
method: gptq
effort: best
bits: 4
