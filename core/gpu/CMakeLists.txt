ckpt_library(gpu PUBLIC ckpt_os ${CMAKE_DL_LIBS})
