ckpt_library(command_line PUBLIC ckpt_service PRIVATE CLI11::CLI11)
target_compile_options(ckpt_command_line PRIVATE -Og)  # it runs once, and is slow to optimise
