# Half the size of bfloat16 and close to lossless, with no calibration.
method: rtn
bits: 8
