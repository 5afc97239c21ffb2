__global__ void twice(float* values) { values[blockIdx.x] *= 2; }

void twice_on_gpu(float* values, int count) { twice<<<count, 1>>>(values); }
