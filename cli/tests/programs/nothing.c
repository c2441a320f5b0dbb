/* Built statically, to stand for a program that cannot load the library. */
int main(void)
{
    return 0;
}
